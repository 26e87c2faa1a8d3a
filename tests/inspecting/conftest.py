import json

import pytest

import datakit
from tests.inspecting import support

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"  # noqa: E501


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A folder with the sources, a tokenizer, and an output of each kind."""
    folder = tmp_path_factory.mktemp("inspecting")
    files = support.python_files()
    tokenizer = support.write_tokenizer(folder / "tokenizer", files.values())
    shared = {"tokenizer": tokenizer, "seq_len": 256, "workers": 1}
    dropped = {"empty.py": "", "wide.py": "x = 1; " * 200, "made.py": "# Auto-generated. DO NOT EDIT.\nx = 1\n"}
    source = support.write_files(folder / "source", files | dropped)
    datakit.infill(source, out=folder / "examples", task_bytes=6000, **shared)
    datakit.pack(folder / "examples", out=folder / "packed", workers=1)

    odd = {support.ODD_NAME: f"{support.MARKUP}\n{support.ESCAPES}\n<eom>\n"}
    odd["wide" + support.ODD_NAME] = support.ESCAPES + support.MARKUP + "x" * 1000
    datakit.infill(support.write_files(folder / "odd-source", odd), out=folder / "odd", pack=True, rate=0, **shared)

    turns = [[("user", f"question {i}"), ("assistant", f"answer {i}")] for i in range(3)]
    lines = [json.dumps({"messages": [{"role": role, "content": text} for role, text in chat]}) for chat in turns]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    datakit.tokenize(
        folder / "chats.jsonl", chat=True, chat_template=TEMPLATE, pack=True, out=folder / "chats", **shared
    )
    return folder
