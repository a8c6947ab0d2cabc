"""Made-up words and their tokenizer, so that no script needs a hub."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

WORDS = [consonant + vowel for consonant in "bdgklmnp" for vowel in "aeiou"]
SPECIAL = {"pad_token": "[pad]", "unk_token": "[unknown]", "bos_token": "[start]", "eos_token": "[end]"}
_source = random.Random(6)


def phrase(length):
    return " ".join(_source.choices(WORDS, k=length))


def tokenizer():
    vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, SPECIAL["unk_token"]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **SPECIAL)
