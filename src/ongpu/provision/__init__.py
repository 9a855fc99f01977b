"""`hosts setup`: the one part of ongpu that uses root."""
