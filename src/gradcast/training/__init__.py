"""What a backtest and the daily job share: the encoded dataset, progressive validation and learning-rate tuning."""
