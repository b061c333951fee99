"""What is trained (pretraining, a label or vessel masks), and the predictor that results."""
