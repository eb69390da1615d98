"""Errors and text on their way between processes."""

from hypothesis import given
from hypothesis import strategies as st

from envserver.protocol import errors, messages, text


def test_every_error_keeps_its_class_and_words():
    for kind in errors.BY_NAME.values():
        error = messages.decode_reply(messages.encode(messages.Failure.of(kind("é\udcff")))).error()
        assert (type(error), str(error)) == (kind, "é?")
    assert issubclass(errors.InvalidRequest, ValueError) and len(errors.BY_NAME) == 7


@given(st.text())
def test_plain_text_cannot_steer_a_terminal_or_split_a_log_line(words):
    assert text.plain(words).isprintable()
    assert text.plain(words) == words or not words.isprintable()
