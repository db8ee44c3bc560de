"""Reading what PaddlePaddle has saved."""
