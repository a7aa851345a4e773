"""Bytes as text, and the personal data in text."""

import re
import unicodedata
from contextlib import suppress

import phonenumbers
from bs4 import UnicodeDammit

from ..base.errors import InputError

# Wider than the study's own pattern: a user's people have apostrophes, and other alphabets.
ANY_ADDRESS = re.compile(
    r"(?<![\w.+-])(?:[\w.+-]+'){0,3}[\w.+-]+@(?:[\w-]+\.)+"
    r"(?:xn--[a-z0-9-]+|[A-Za-z]{2,}|[^\W\d_]{2,})"
)
ANY_NUMBER = re.compile(r"(?<!\d)\+?\(?\d(?:[ ().\u2010-\u2015/-]{0,3}\d){6,16}(?!\d)")


def decode(raw: bytes, declared: str | None = None) -> str:
    """By its declared encoding or byte-order mark; else UTF-8; else Excel's Windows-1252."""
    known, usual = [declared] if declared else [], ["utf-8", "windows-1252"]
    return UnicodeDammit(raw, known, user_encodings=usual).unicode_markup or ""


def read_text(raw: bytes) -> str:
    if "\0" in (text := decode(raw)):
        raise InputError("it is not text. Save it as UTF-8.")
    return text


def tidy(text: str) -> str:
    visible = re.sub("[\0\u200b\u200e\u200f\u2060\ufeff]", "", text)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def national_digits(number: str) -> str:
    """What every way of writing a phone number shares. Empty if it is no whole number."""
    with suppress(phonenumbers.NumberParseException):
        # The region only says how to read a leading 1.
        digits = str(phonenumbers.parse(re.sub(r"^\(?00", "+", number), "US").national_number)
        return digits if len(digits) >= 7 else ""
    return ""
