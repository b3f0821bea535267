"""Front ends for oneDNN's and MIOpen's own test commands. Each turns upstream's text into cases."""
