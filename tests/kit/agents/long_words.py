"""A task set of verifiers, with a tool. It runs under .venv-verifiers."""

import verifiers.v1 as vf

__all__ = ["WordsTaskset"]


class Ruler(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "ruler"

    @vf.tool
    def double(self, number: int) -> str:
        """Double a number."""
        return f"twice is {2 * number}"


class WordData(vf.TaskData):
    answer: str


class WordTask(vf.Task[WordData]):
    @vf.reward(weight=0.5)
    async def length(self, trace: vf.Trace) -> float:
        if trace.last_reply == "trip":
            raise RuntimeError("fell over")
        return len(trace.last_reply.encode())

    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return 100.0 * (trace.last_reply == self.data.answer)


class WordsConfig(vf.TasksetConfig):
    split: str = "train"
    has_ruler: bool = False
    ruler: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class WordsTaskset(vf.Taskset[WordTask, WordsConfig]):
    INFINITE = True

    def load(self):
        for number in range(10**9):
            prompt = f"Say {self.config.split} word {number}."
            yield WordTask(WordData(prompt=prompt, system_prompt="Be brief.", answer="yes"), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Ruler(config.ruler)] if config.has_ruler else []


if __name__ == "__main__":
    Ruler.run()
