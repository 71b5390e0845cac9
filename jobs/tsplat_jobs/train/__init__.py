"""Training and evaluation of the transfer grid."""
