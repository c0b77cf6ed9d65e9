"""The study of arXiv:2108.03068, with our navigator and a recurrent one beside its three."""
