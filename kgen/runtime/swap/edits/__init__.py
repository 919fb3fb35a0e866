"""The calls that the patch of `kgen adopt --script` writes into a program."""
