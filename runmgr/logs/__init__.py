"""What an attempt reports: metrics, TensorBoard events, printed output and progress."""
