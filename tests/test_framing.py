"""Messages and output arrive the same however a pipe cuts them."""

import io
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.framing import READ_BYTES, TAIL_BYTES, CappedText, FrameBuffer, decode_output, frame, read_frames

MESSAGES = st.lists(st.binary().map(lambda data: data.replace(b"\n", b"\r")))
LEFT_OUT = re.compile(r"\n\[([\d,]+) bytes of output are left out\]\n")


def pieces_of(stream, data):
    cuts = data.draw(st.sets(st.integers(0, len(stream)), max_size=12))
    return [stream[start:end] for start, end in pairwise(sorted({0, *cuts, len(stream)}))]


def text_of(pieces, **limits):
    passed_on = []
    output = CappedText(passed_on.append, **limits)
    for piece in pieces:
        output.feed(piece)
    output.flush()
    return "".join(passed_on)


@given(MESSAGES, st.data())
def test_messages_arrive_whole_however_the_stream_is_cut(messages, data):
    buffer, pieces = FrameBuffer(), pieces_of(b"".join(map(frame, messages)), data)
    assert [message for piece in pieces for message in buffer.feed(piece)] == messages


@given(MESSAGES, st.data())
def test_a_message_that_is_cut_short_is_never_given_out(messages, data):
    stream = b"".join(map(frame, messages))
    written = stream[: data.draw(st.integers(0, len(stream)))]
    assert list(read_frames(io.BytesIO(written).read)) == messages[: written.count(b"\n")]


@pytest.mark.parametrize("size", [READ_BYTES - 1, READ_BYTES, READ_BYTES + 1, 9 << 20])
def test_a_message_may_be_larger_than_a_pipe(size):
    messages = [b"x" * size, b"", b"next"]
    assert list(read_frames(io.BytesIO(b"".join(map(frame, messages))).read)) == messages


def test_a_message_that_would_arrive_as_two_is_refused():
    with pytest.raises(ValueError, match="line break"):
        frame(b"one\ntwo")


@given(st.binary() | st.text("aµ€😀 \r\n").map(str.encode), st.data())
def test_output_is_the_same_text_however_it_is_cut(stream, data):
    assert text_of(pieces_of(stream, data)) == decode_output(stream)


def test_output_is_redacted_and_may_be_of_any_encoding():
    assert decode_output(b"\xb5s at https://me:swordfish@host") == "\ufffds at https://me:<redacted>@host"


@given(st.integers(0, 3000), st.integers(1, 1000), st.sampled_from([" ", "\n"]))
def test_a_flood_keeps_its_head_and_tail_and_counts_the_rest(head_bytes, piece_bytes, separator):
    printed = "".join(f"{number}{separator}" for number in range(5000))
    stream = printed.encode()
    pieces = [stream[start : start + piece_bytes] for start in range(0, len(stream), piece_bytes)]
    head, left_out, tail = LEFT_OUT.split(text_of(pieces, head_bytes=head_bytes))
    assert printed.startswith(head) and printed.endswith(separator + tail)
    assert len(head) < head_bytes + piece_bytes and TAIL_BYTES - 10 < len(tail) <= TAIL_BYTES
    assert len(head) + int(left_out.replace(",", "")) + len(tail) == len(printed)
