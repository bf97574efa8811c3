"""Tokenizers and chat templates, to and from GGUF metadata and Hugging Face folders.

Nothing here warns. A function that has something to tell the user appends it to its `notes`.
"""

from q7x2.tokenizer.files import vocabulary_file as vocabulary_file
from q7x2.tokenizer.folder import from_folder as from_folder
from q7x2.tokenizer.folder import stop_tokens_from_folder as stop_tokens_from_folder
from q7x2.tokenizer.folder import suppressed_tokens_from_folder as suppressed_tokens_from_folder
from q7x2.tokenizer.gguf_reader import from_gguf as from_gguf
from q7x2.tokenizer.gguf_reader import write_folder as write_folder
from q7x2.tokenizer.gguf_writer import to_gguf as to_gguf
from q7x2.tokenizer.interface import Tokenizer as Tokenizer
from q7x2.tokenizer.vocabulary import stop_tokens_from_gguf as stop_tokens_from_gguf
from q7x2.tokenizer.vocabulary import suppressed_tokens_from_gguf as suppressed_tokens_from_gguf
