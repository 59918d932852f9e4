import re


def get_adapter_note(result):
    (note,) = [note for note in getattr(result, "plan", result).notes if note.kind == "adapter"]
    return note


def get_stated_error(result):
    return float(re.search(r"([\d.]+)%", get_adapter_note(result))[1]) / 100


def get_stated_rank(result):
    return int(re.search(r"rank (\d+)", get_adapter_note(result))[1])
