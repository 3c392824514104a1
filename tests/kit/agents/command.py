"""An agent that is a program, with only the standard library."""

import json
import os
import sys
from pathlib import Path
from urllib.request import Request, urlopen

if __name__ == "__main__":
    messages = [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]
    body = json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as response:
        reply = json.load(response)["choices"][0]["message"]["content"]
    Path(os.environ["ROLLSWARM_REWARD_FILE"]).write_text(str(len(reply.encode())))
