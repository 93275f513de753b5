"""Speed, memory and accuracy, against the peers and the hardware's limit."""
