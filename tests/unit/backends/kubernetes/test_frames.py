import asyncio
import base64
import contextlib
import gzip

from traingate.backends.kubernetes.frames import BrokenStreamError, Delivery, Parcel, Record

LOG = b"step 1\r\nend 0 own 1 2\n\xff\x00partial"


def frames(offset=0):
    return b"idle\nlog %d %d\n%send 3 own 1.5 2.5\noutput 3 whole\ntar" % (offset, len(LOG) - offset, LOG[offset:])


def parcel(data):
    return b"a warning\nparcel " + base64.b64encode(gzip.compress(data)) + b"\n"


def deliver(folder, *sources):
    """Read each source in turn, as far as it goes. A source is made from the offset reached so far."""
    pieces = []

    async def on_log(data):
        pieces.append(data)

    async def read():
        for source in sources:
            with contextlib.suppress(BrokenStreamError):
                async for _ in delivery.read(source(delivery.offset)):
                    pass

    delivery = Delivery(folder / "output.tar", on_log)
    asyncio.run(read())
    return b"".join(pieces), delivery


def stream(data):
    reader = asyncio.StreamReader()
    reader.feed_data(data)
    reader.feed_eof()
    return reader


def test_a_stream_cut_at_any_byte_goes_on_live_or_from_the_parcel_with_nothing_lost_or_doubled(tmp_path):
    for cut in range(len(frames())):
        for rest in (lambda offset: stream(frames(offset)), lambda _: Parcel(parcel(frames()))):
            log, delivery = deliver(tmp_path, lambda _, cut=cut: stream(frames()[:cut]), rest)
            assert (log, delivery.record, delivery.extent) == (LOG, Record(3, "own", 1.5, 2.5), "whole")
            assert delivery.archive.read_bytes() == b"tar"


def test_a_parcel_cut_short_is_never_taken_for_whole(tmp_path):
    whole = parcel(frames())
    for cut in range(len(whole) - 20):  # the last bytes are gzip's own
        _, delivery = deliver(tmp_path, lambda _, cut=cut: Parcel(whole[:cut]))
        assert (delivery.extent, delivery.archive.exists()) == ("none", False)


def test_a_gap_in_the_log_is_shown(tmp_path):
    log, _ = deliver(tmp_path, lambda _: Parcel(parcel(frames(8))))
    assert log == b"\ntraingate: 8 bytes of this pod's log are lost here\n" + LOG[8:]
