"""Runs on the lab's real schedulers while things break, and then a look at what became of them."""
