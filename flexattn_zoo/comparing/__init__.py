"""`flexattn-zoo compare`: what variants cost and save in a pretrained model, or in training."""
