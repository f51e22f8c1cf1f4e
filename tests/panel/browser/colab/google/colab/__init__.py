from google.colab import output as output
