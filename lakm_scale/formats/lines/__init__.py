"""Text formats with one self-contained record in each line: JSON Lines, word2vec and GloVe."""
