"""Learning-augmented k-means: one module for each method.

"Algorithm N" refers to "New Algorithms for the Learning-Augmented k-means Problem" (OpenReview Xuyp1dGAbi).
"""
