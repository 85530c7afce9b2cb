def train(lr):
    return lr
