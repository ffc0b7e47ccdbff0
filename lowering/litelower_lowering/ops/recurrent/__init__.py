"""Recurrent layers: LSTM, RNN and SVDF."""
