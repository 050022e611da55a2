"""What wrappers learn during training, which an agent needs and so takes along."""
