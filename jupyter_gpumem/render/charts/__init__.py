"""Charts, each as a plotly figure and as a static drawing."""
