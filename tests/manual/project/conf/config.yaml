batch_size: {32/n}
