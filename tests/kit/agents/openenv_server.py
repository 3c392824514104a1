"""Three OpenEnv environments behind one port, which it prints. It runs under .venv-openenv."""

import random
import socket
import threading
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)

SESSIONS = 2
sessions = {"open": 0, "most": 0}
lock = threading.Lock()


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Walk(Environment):
    """Each message is a stride, whose length is its reward. The walk ends after `strides` of them."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    left = None

    def reset(self, seed=None, strides=2):
        with lock:
            sessions["open"] += 1
            sessions["most"] = max(sessions.values())
        self.left = strides
        return Heard(text=f"Start at {random.Random(seed).randrange(100)}.", metadata={"secret": "hidden"})

    def step(self, action):
        if action.message == "trip":
            raise RuntimeError("fell over")
        self.left -= 1
        return Heard(text=f"{self.left} to go", reward=len(action.message.encode()), done=not self.left)

    def close(self):
        with lock:
            sessions["open"] -= self.left is not None


class Move(Action):
    direction: Literal["up", "down"]
    distance: int = 1


class Position(Observation):
    height: int
    weather: str = "fair"


class Climb(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None):
        self.height = 0
        return Position(height=0)

    def step(self, action):
        self.height += action.distance if action.direction == "up" else -action.distance
        return Position(height=self.height, done=self.height >= 3, reward=float(self.height >= 3))


class Safe(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("safe")

        @tools.tool
        def dial(number: int) -> str:
            """Try a number."""
            self.is_open = number == 7
            return "open" if self.is_open else f"not {number}"

        super().__init__(tools)

    def reset(self, seed=None):
        self.is_open = False
        return Heard(text="Open the safe.")

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        observation.done, observation.reward = self.is_open, float(self.is_open)
        return observation

    def _step_impl(self, action, **kwargs):
        raise ValueError(action)


if __name__ == "__main__":
    app = FastAPI()
    app.get("/sessions")(lambda: sessions)
    app.mount("/walk", create_app(Walk, Say, Heard, max_concurrent_envs=SESSIONS))
    app.mount("/climb", create_app(Climb, Move, Position, max_concurrent_envs=SESSIONS))
    app.mount("/safe", create_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=SESSIONS))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
