"""The places where the panel can be shown: the sidebar, a widget and its picture, and the page for Colab."""
