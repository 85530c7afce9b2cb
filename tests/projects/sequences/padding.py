from torch.nn.utils.rnn import pad_sequence


def pad(sentences):
    return {"tokens": pad_sequence(sentences, batch_first=True)}
