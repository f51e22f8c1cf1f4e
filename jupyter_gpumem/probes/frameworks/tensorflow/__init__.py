"""TensorFlow and Keras: their allocators' counters, their objects and their tapes."""
