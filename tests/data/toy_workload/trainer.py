"""The toy workload's training, which is a gradient that grows with the step."""

import torch

from gradcheck_harness.judge.trainer import Trainer
from gradcheck_harness.record.recorder import Recorder
from gradcheck_harness.record.recording import Recording


class ToyTrainer(Trainer):
    def record(self, case, run, request):
        recording = Recording()
        recorder = Recorder(0, request, recording.receive)
        for step in range(1, case.steps + 1):
            gradient = torch.arange(1.0, 9.0) * step * (case.factor if run.graphs else 1)
            recorder.add("weight", "param_grad", gradient)
            recorder.remarks.replays["model"] += run.graphs
            recorder.end_step()
        recording.remarks = [recorder.finish()]
        return recording
