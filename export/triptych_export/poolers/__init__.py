"""Reading what a checkpoint does after its network: pooling, projector and classifier."""
