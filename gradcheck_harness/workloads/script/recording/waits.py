"""Testing whether a failure is a missing wait between a replay's stream and another stream."""

import torch

from ....record.live.graphs import Capture, Onlooker
from ....record.live.link import Link
from ....record.live.places import here


class ReplayWaits(Onlooker):
    """Notes the line that replays. If the run asks, it waits for the GPU around each replay."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def replaying(self, capture: Capture) -> None:
        remarks = self._link.remarks
        is_aside = torch.cuda.current_stream() != torch.cuda.default_stream()
        if not remarks.replay_line or (is_aside and not remarks.replays_on_side_stream):
            remarks.replay_line = here().quoted()
            remarks.replays_on_side_stream = is_aside
        self.replayed(capture)

    def replayed(self, capture: Capture) -> None:
        if self._link.order.request.question == "waits":
            torch.cuda.synchronize()
