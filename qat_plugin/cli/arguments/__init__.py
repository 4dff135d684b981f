"""Each command's help and arguments. Nothing here imports Keras, so help and wrong arguments need no wait."""
