"""Train examples/sentiment with rollswarm and with TRL, and compare sentiment against KL from the base model.

Both sides get the same prompts in the same order, and the same settings. One evaluator, which uses only
transformers, measures both. FOLDER keeps each side's figures, and a side that it has is not trained again.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path
from statistics import fmean, stdev

import tomlkit
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from benchmarks import ROOT
from benchmarks.common import heading, parser, row
from rollswarm.node import export
from rollswarm.node.config.settings import read_settings
from rollswarm.node.config.user_code import CodeLoader
from rollswarm.node.tasks.sources.loading import open_source

EXAMPLE = ROOT / "examples" / "sentiment"
EVALUATION_BATCH = 64


class Job:
    """The example, on-policy as TRL is, with its prompts."""

    def __init__(self, seed, scratch):
        self.scratch = scratch
        self.run_file = shutil.copytree(EXAMPLE, scratch / "example") / "run.toml"
        tables = tomlkit.parse(self.run_file.read_text())
        tables["training"].update(seed=seed, max_lag=0)
        self.every = int(tables["eval"]["every"])
        with self._write(tables) as source:
            self.held_out = [task.prompt for task in source.held_out]
        # The run evaluates nothing itself, and still keeps the held-out prompts out of training.
        rows = (json.dumps({"prompt": prompt}) for prompt in self.held_out)
        self.run_file.with_name("held-out.jsonl").write_text("\n".join(rows))
        tables["tasks"]["held_out"] = "held-out.jsonl"
        tables["eval"]["tasks"] = 0
        with self._write(tables) as source:
            training = self.settings.training
            self.prompts = [source.at(at).prompt for at in range(training.steps * training.groups_per_step)]
        assert set(self.prompts).isdisjoint(self.held_out)
        self.steps = range(self.every, training.steps + 1, self.every)

        self.tokenizer = AutoTokenizer.from_pretrained(self.settings.model.name)
        lengths = {len(self.tokenizer.encode(prompt)) for prompt in self.prompts + self.held_out}
        assert len(lengths) == 1, "left padding would shift GPT-2's positions in TRL's training pass"
        options = self.settings.rewards[0].options
        self._label = options["label"]
        self._classifier = pipeline("text-classification", options["model"], top_k=None, device="cpu")

    def _write(self, tables):
        """Write the run file, read its settings, and open its tasks."""
        self.run_file.write_text(tomlkit.dumps(tables))
        self.settings = read_settings(self.run_file)
        return closing(open_source(self.settings, CodeLoader(self.run_file.parent, {})))

    def sentiment(self, prompts, completions, **_):
        """The classifier's probability that each text is positive. TRL takes no two-label model by its id."""
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        results = self._classifier(texts, batch_size=32)
        return [next(item["score"] for item in result if item["label"] == self._label) for result in results]


def train_with_rollswarm(job):
    """Run `rollswarm train` with a local worker, and return the folder of each measured step's model."""
    home = job.scratch / "run"
    arguments = ["train", job.run_file, "--dir", home, "--threads", "1", "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "rollswarm.cli", *arguments], check=True, stdout=sys.stderr)
    folders = {step: job.scratch / f"step-{step}" for step in job.steps}
    for step, folder in folders.items():
        export(home, folder, step=step)
    return folders


def train_with_trl(job):
    """Run TRL's GRPOTrainer, and return the folder of each measured step's model."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    training, sampling, loss = job.settings.training, job.settings.sampling, job.settings.loss
    config = GRPOConfig(
        output_dir=str(job.scratch),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
        save_steps=job.every,
        save_only_model=True,
        shuffle_dataset=False,
        disable_dropout=True,  # GPT-2 has dropout, which rollswarm never applies.
        use_bias_correction_kl=True,  # As ours: k3 times the importance ratio.
        seed=training.seed,
        max_steps=training.steps,
        num_generations=sampling.group_size,
        per_device_train_batch_size=training.groups_per_step * sampling.group_size,
        max_completion_length=sampling.max_tokens,
        temperature=sampling.temperature,
        learning_rate=training.learning_rate,
        lr_scheduler_type=training.schedule,
        weight_decay=training.weight_decay,
        max_grad_norm=training.max_grad_norm,
        loss_type=loss.name,
        scale_rewards=loss.scale_rewards,
        beta=loss.kl,
    )
    tasks = Dataset.from_dict({"prompt": job.prompts})
    with redirect_stdout(sys.stderr):
        GRPOTrainer(job.settings.model.name, job.sentiment, config, tasks).train()
    return {step: job.scratch / f"checkpoint-{step}" for step in job.steps}


def untrained(job):
    return {0: job.settings.model.name}


SIDES = {"base": untrained, "TRL": train_with_trl, "rollswarm": train_with_rollswarm}


@torch.inference_mode()
def measure(job, model_folder, samples):
    """Sample completions of the held-out prompts, and return each one's text, sentiment and KL.

    The KL is exact at each position, over the whole vocabulary, and is summed over the completion.
    """
    policy = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(job.settings.model.name, dtype=torch.float32)
    eos = job.tokenizer.eos_token_id
    prompts = job.held_out * samples
    completions, kls = [], []
    for start in range(0, len(prompts), EVALUATION_BATCH):
        torch.manual_seed(start)
        inputs = job.tokenizer(prompts[start : start + EVALUATION_BATCH], return_tensors="pt")
        sampled = policy.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            max_new_tokens=job.settings.sampling.max_tokens,
            pad_token_id=eos,
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = len(sampled.logits)
        ids = sampled.sequences[:, -length:]
        logprobs = torch.stack(sampled.logits, dim=1).log_softmax(-1)  # [rows, length, vocabulary]
        base_logprobs = base(sampled.sequences[:, :-1], logits_to_keep=length).logits.log_softmax(-1)
        token_kls = (logprobs.exp() * (logprobs - base_logprobs)).sum(-1)
        is_eos = (ids == eos).int()
        is_sampled = is_eos.cumsum(1) - is_eos == 0
        kls += (token_kls * is_sampled).sum(1).tolist()
        completions += job.tokenizer.batch_decode(ids, skip_special_tokens=True)
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    return {"texts": texts, "sentiment": job.sentiment(prompts, completions), "kl": kls}


def cpu_seconds():
    """The CPU time of this process and of its children that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def run_side(side, seed, samples):
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(seed, Path(scratch))
        started = cpu_seconds()
        folders = SIDES[side](job)
        seconds = cpu_seconds() - started
        steps = {step: measure(job, folder, samples) for step, folder in folders.items()}
        return {"prompts": len(job.held_out), "cpu_seconds": seconds, "steps": steps}


def mean_and_error(values, prompts, digits):
    """The mean and its standard error, with the samples of one prompt counted as one observation."""
    means = [fmean(values[index::prompts]) for index in range(prompts)]
    return f"{fmean(means):.{digits}f} ± {stdev(means) / prompts**0.5:.{digits}f}"


def main():
    arguments = parser(__doc__, gsm8k=False, numerics=False)
    arguments.add_argument("folder", type=Path)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--samples", type=int, default=2, help="for each held-out prompt")
    arguments.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    given = arguments.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for side in given.sides:
        path = given.folder / f"{side}-{given.seed}.json"
        if not path.exists():
            path.write_text(json.dumps(run_side(side, given.seed, given.samples)))
        results[side] = json.loads(path.read_text())
    heading("Trained by", "Step", "Sentiment", "KL, nats a completion", "Sample")
    for side, result in results.items():
        for step, measured in result["steps"].items():
            sentiment = mean_and_error(measured["sentiment"], result["prompts"], 3)
            kl = mean_and_error(measured["kl"], result["prompts"], 2)
            row(side, step, sentiment, kl, json.dumps(measured["texts"][0]))
    heading("Trained by", "CPU-seconds, with start-up and saving")
    for side, result in results.items():
        row(side, f"{result['cpu_seconds']:.0f}")


if __name__ == "__main__":
    main()
