"""The LSTM and GRU on the CPU. A team of tasks takes some sequences through every step."""
