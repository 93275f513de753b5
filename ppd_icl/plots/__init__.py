"""Pictures. Each function returns a Matplotlib figure and sets no global style."""
