import json
import os
import pty
import re
import struct
import termios
from contextlib import suppress
from unittest.mock import Mock

import pytest
from helpers import finish, flags, metrics, start, summary


def wandb_history(run):
    """The log is a LevelDB journal of protobuf records: 32 kB blocks of pieces, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    data, position, record, rows = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (room := -position % 32768) and room < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            if items := Record.FromString(record).history.item:
                rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
            record = b""
    return rows


def test_wandb_offline_and_tensorboard_hold_the_metrics(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train({"log.wandb": "offline", "log.tensorboard": True})
    rows, history = metrics(run), wandb_history(run)
    assert [(row["_step"], row["loss"]) for row in history] == [(row["step"], row["loss"]) for row in rows]
    assert history[-1]["gate_path_norm/layer_1"] == rows[-1]["gradients"][1]["gate_path_norm"]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])


def test_wandb_without_a_key_goes_offline_and_never_asks(settings, tmp_path):
    keyboard, terminal = pty.openpty()  # nobody will type
    local = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    job = start("train", *flags(settings | {"log.wandb": "online"}), stdin=terminal, env=os.environ | local)
    code, _, err = finish(job)
    os.close(keyboard)
    assert code == 0 and "logging offline" in err
    assert wandb_history(settings["out"])[-1]["step"] == 30


def test_an_online_run_continues_under_its_id(train, monkeypatch):
    monkeypatch.setattr("wandb.init", init := Mock())
    train({"log.wandb": "online"})
    run = train({"log.wandb": "online", "train.max_steps": 40})
    assert [(call.kwargs["id"], call.kwargs["resume"]) for call in init.call_args_list] == [
        (summary(run)["id"], "allow")
    ] * 2
    steps = [call.kwargs["step"] for call in init.return_value.log.call_args_list]
    assert steps == sorted(steps) and set(steps) == {row["step"] for row in metrics(run)}
    assert init.call_args.kwargs["settings"].finish_timeout >= 60  # or a finished run is shown as crashed
    init.return_value.finish.assert_called_with(0)


def test_a_terminal_gets_a_live_bar(settings):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    job, shown = start("train", *flags(settings), stderr=terminal), b""
    os.close(terminal)
    with suppress(OSError):  # how a terminal ends
        while data := os.read(screen, 4096):
            shown += data
    assert finish(job)[0] == 0
    assert re.search(r"\r *50% \|.*\| step 15 +perplexity [\d.]+ +[\d,]+ tokens/s +\d\d:\d\d left", shown.decode())
