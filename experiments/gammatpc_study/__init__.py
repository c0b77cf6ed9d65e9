"""Every study of arXiv:2207.07805 that needs no telescope, in one run and one report."""
