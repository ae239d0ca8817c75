"""The adapter for prefill and decode instances of vLLM. It plays the router between them.

The router asks a prefill instance for one token, drops it, and hands the request on to its decoder
with the `kv_transfer_params` that came back. With `both_at_once` it sends both legs together, as
vLLM's proxy for the push connector does.
"""

import json
from functools import partial
from typing import Any

from attrs import evolve
from vllm.config import KVTransferConfig
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine import EngineCoreRequestType as Message

from stepcheck_adapters.vllm import front_end
from stepcheck_adapters.vllm.connectors.network import Network, port_of, turn_the_push_thread
from stepcheck_adapters.vllm.connectors.offload import OF_OFFLOADING, VLLMOffload
from stepcheck_adapters.vllm.core import Core
from stepcheck_adapters.vllm.known import transfers
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config, Feature, Finish, Output, Request, Transfer

_LEASES = (30, 12)
_REGISTRATION_TIMEOUT = 30
_PATIENCE = 64
"""In steps, and so in seconds: a registration's timeout, and then a lease."""
_OF_A_PART = ("kv_connector", "kv_role", "kv_buffer_device", "kv_connector_extra_config")


class VLLMNixl(VLLMOffload):
    """NIXL's pull or push connector. With `host_blocks`, beside offloading under MultiConnector."""

    profile = evolve(
        VLLMOffload.profile,
        features=VLLMOffload.profile.features - {Feature.ID_REUSE} | {Feature.DISAGGREGATION},
        options={
            **VLLMOffload.common_options,
            **OF_OFFLOADING,
            "push": (False, False, True),
            "both_at_once": (False, False, True),
            "kv_lease_duration": _LEASES,
            "slow_prefills": (False, True),
        },
        patience=_PATIENCE,
        known=(*VLLMOffload.profile.known, *transfers.OF_NIXL),
    )

    def __init__(self, config: Config, executor: Executor) -> None:
        self._both_at_once = bool(config.options.get("both_at_once"))
        self._pushes = self._both_at_once or bool(config.options.get("push"))
        # A push connector has no other way to learn that its KV has come.
        self._network = Network(executor, loses_notices=not self._pushes)
        self._prefilling: dict[str, Request] = {}
        self._computing: set[int] = set()
        """The ranks whose forward pass is taking its time."""
        super().__init__(config, executor)

    def kv_transfer_config(self, rank: int) -> KVTransferConfig:
        config = self.config
        if not config.prefill_ranks:
            return super().kv_transfer_config(rank)
        extra = {
            "kv_lease_duration": config.options.get("kv_lease_duration", _LEASES[0]),
            "push_registration_timeout": _REGISTRATION_TIMEOUT,
        }
        nixl = self.connector(
            "NixlPushConnector" if self._pushes else "NixlConnector",
            extra,
            kv_role="kv_producer" if rank < config.prefill_ranks else "kv_consumer",
            engine_id=_engine_id(rank),
            kv_buffer_device="cuda",
        )
        if not config.host_blocks:
            return nixl
        both = nixl, super().kv_transfer_config(rank)
        parts = [{name: getattr(part, name) for name in _OF_A_PART} for part in both]
        return self.connector("MultiConnector", {"connectors": parts}, engine_id=_engine_id(rank))

    def abort(self, request_id: str) -> None:
        self._cancel_the_prefill(request_id)
        super().abort(request_id)

    def _heard(self, message: EngineCoreOutput) -> Output:
        if message.finish_reason is not None:
            self._cancel_the_prefill(message.request_id)
        return super()._heard(message)

    def _cancel_the_prefill(self, request_id: str) -> None:
        request = self._prefilling.pop(request_id, None)
        if request and request.prefill_rank is not None:
            self._cores[request.prefill_rank].send(Message.ABORT, [request_id])

    def _start(self, rank: int) -> Core:
        core = super()._start(rank)
        if self.config.prefill_ranks:
            self._network.workers[rank] = _nixl_of(core.model_executor.connector)
            _nixl_of(core.scheduler.connector).connector_scheduler.side_channel_port = port_of(rank)
        return core

    def _send(self, request: Request, message: EngineCoreRequest) -> None:
        if (rank := request.prefill_rank) is None:
            super()._send(request, message)
            return
        self._prefilling[request.id] = request
        prompt_only = evolve(request, rank=rank, max_tokens=1)
        self._send_leg(prompt_only, {"do_remote_decode": True, "do_remote_prefill": False})
        if self._both_at_once:
            peer = {"engine_id": _engine_id(rank), "request_id": request.id}
            address = {"host": "localhost", "port": port_of(rank)}
            told = {f"remote_{name}": value for name, value in (peer | address).items()}
            roles = {"do_remote_prefill": True, "do_remote_decode": False}
            self._send_leg(request, {**told, **roles, "tp_size": 1, "pp_size": 1})

    def _send_leg(self, request: Request, parameters: dict[str, Any] | None) -> None:
        message = front_end.core_request(request, self.config, self._clock)
        message.sampling_params.extra_args = {
            "kv_transfer_params": json.loads(json.dumps(parameters))
        }
        super()._send(request, message)

    def _turn(self) -> None:
        for worker in self._network.workers.values() if self._pushes else ():
            turn_the_push_thread(worker.connector_worker)
        self._network.pass_a_second()
        for rank, core in enumerate(self._cores):
            if rank in self._computing:
                continue
            is_slow = rank < self.config.prefill_ranks and self.config.options.get("slow_prefills")
            launched = is_slow and core.model_executor.launched
            core.turn()
            if is_slow and core.model_executor.launched > launched:
                self._computing.add(rank)
                self._network.send(Transfer(rank, rank), partial(self._computing.remove, rank))

    def _messages(self) -> list[EngineCoreOutputs]:
        prefillers = self.config.prefill_ranks
        for rank, core in enumerate(self._cores[:prefillers]):
            for output in (each for message in core.take_outputs() for each in message.outputs):
                if output.finish_reason is not None and output.request_id in self._prefilling:
                    hop = Transfer(rank, self._prefilling[output.request_id].rank)
                    self._network.send(hop, partial(self._hand_over, output))
        return super()._messages()

    def _hand_over(self, output: EngineCoreOutput) -> None:
        if not (request := self._prefilling.pop(output.request_id, None)):
            return
        if output.finish_reason is FinishReason.ERROR:
            super().abort(request.id)
            self._own_outputs.append(Output(request.id, finish=Finish.FAILED))
        elif not self._both_at_once:
            self._send_leg(request, output.kv_transfer_params)


def _engine_id(rank: int) -> str:
    return f"engine-{rank}"


def _nixl_of(connector: Any) -> Any:
    return getattr(connector, "_connectors", [connector])[0]
