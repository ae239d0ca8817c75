"""vLLM's scheduler alone on a workload: no engine core, no worker, no shadow and no checker."""

import gc
import time

from stepcheck.workload.timing import Cost
from stepcheck.workload.traffic import Workload
from stepcheck_adapters.vllm import VLLM
from stepcheck_adapters.vllm.front_end import core_request
from stepcheck_adapters.vllm.releases import construct
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config


def rows_and_seconds(workload: Workload, config: Config) -> tuple[int, float]:
    """Only `add_request`, `schedule` and `update_from_output` are timed, in CPU seconds."""
    from vllm.v1.outputs import ModelRunnerOutput

    [core] = VLLM(config, Executor())._cores
    scheduler, cost = core.scheduler, Cost()
    gc.freeze()
    now, sent, rows, seconds = 0.0, 0, 0, 0.0
    while sent < len(workload) or scheduler.has_unfinished_requests():
        if not scheduler.has_unfinished_requests():
            now = max(now, workload.arrivals[sent])
        arrivals = []
        while sent < len(workload) and workload.arrivals[sent] <= now:
            message = core_request(workload.request(sent, 1), config, arrival_time=sent)
            arrivals.append(core.preprocess_add_request(message)[0])
            sent += 1

        started = time.process_time()
        for request in arrivals:
            scheduler.add_request(request)
        plan = scheduler.schedule()
        seconds += time.process_time() - started

        batch = [scheduler.requests[id] for id in plan.num_scheduled_tokens]
        answer = construct(
            ModelRunnerOutput,
            req_ids=list(plan.num_scheduled_tokens),
            req_id_to_index={id: index for index, id in enumerate(plan.num_scheduled_tokens)},
            sampled_token_ids=[
                [2] * (each.num_computed_tokens >= each.num_tokens) for each in batch
            ],
        )
        context = sum(each.num_computed_tokens for each in batch)
        now += cost.seconds(plan.total_num_scheduled_tokens, context)
        rows += len(batch)

        started = time.process_time()
        scheduler.update_from_output(plan, answer)
        seconds += time.process_time() - started
    return rows, seconds
