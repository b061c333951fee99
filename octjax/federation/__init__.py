"""Sites, rounds and aggregation, and the study of federated against central against local training."""
