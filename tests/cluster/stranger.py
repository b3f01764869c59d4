"""A process that was not launched with the job. The tests run it in network namespaces of their own."""

import queue
import socket
import sys

from runner.config.request import Request
from runner.config.stored import dump_config
from runner.config.sweep import Jobs
from runner.launch.multinode import messages
from runner.launch.multinode.detect import Launched
from runner.launch.multinode.handshake import Fingerprint, anchors
from runner.launch.multinode.transport import Link, Signer
from runner.protocol import CaseName, Pass, Place

EVERY_PROTOCOL = 3


def listen(path):
    """Record all that crosses the bridge."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        with open(path, "wb", buffering=0) as file:
            while True:
                file.write(tap.recv(1 << 17))


def own_job():
    data = {"kind": "python", "call": "os.mkdir", "axes": {"name": "intruded"}, "args": ["name"]}
    (job,) = Jobs(Request(data={"bench": {"work": data}})).expand()
    return messages.AddJob(number=0, config=dump_config(job.config), tree=None, files=Fingerprint(), anchors=anchors())


def run(name):
    place = Place(rank=0, world_size=1, device="cpu", shown_device="cpu", cores=1, group="0" * 16, spans_processes=0)
    return [
        messages.StartWorker(worker=0, name=name, spans_hosts=False),
        messages.JoinGroup(worker=0, place=place),
        messages.RunCase(worker=0, name=name, work=Pass(case="work")),
    ]


def lead(address, port):
    """Open the store in the first host's place, and ask each of three hosts for something."""
    inbox = queue.SimpleQueue()
    link = Link(Launched(0, 4, address, int(port), True, "kernrig.0"), b"", 120, inbox.put)
    intruding = run(CaseName(job=0, bench="work", variant=None, values={"name": "intruded"}))
    asked = {
        1: [own_job(), *intruding],
        2: intruding,
        3: run(intruding[0].name.model_copy(update={"values": {"name": "own"}})),
    }
    while True:
        message = inbox.get()
        if isinstance(message, messages.Hello):
            for order in (messages.Welcome(interface=None, paths=[], lost_after_s=30), *asked[message.sender]):
                link.send(message.sender, order)


def meddle(address, port):
    """Write to a running job's store, as if from its first host. A Link would also take that host's messages."""
    import torch.distributed as dist

    store, signer = dist.TCPStore(address, int(port)), Signer(b"", 0)
    name = CaseName(job=0, bench="work", variant=None, values={"name": "intruded"})
    for message in (own_job(), *run(name), messages.Finish(code=0, reason=None)):
        for line in signer.seal(1, message.model_dump_json().encode()):
            store.queue_push("kernrig.0/1", line)
    for index in (0, 1):
        for text in ('{"type": "broken", "reason": "forged"}', "x\nbroken forged", ""):
            store.queue_push(f"kernrig.0/{index}", text)
    store.num_keys()


if __name__ == "__main__":
    {"listen": listen, "lead": lead, "meddle": meddle}[sys.argv[1]](*sys.argv[2:])
