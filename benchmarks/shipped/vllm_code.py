"""Where in vLLM the edits of several families go."""

SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
SCHEDULE = "vllm.v1.core.sched.scheduler:Scheduler.schedule"
TRY_ENCODER = "vllm.v1.core.sched.scheduler:Scheduler._try_schedule_encoder_inputs"
ENCODINGS = "vllm.v1.core.encoder_cache_manager:EncoderCacheManager"
HASHES = "vllm.v1.core.kv_cache_utils"
WINDOW = "vllm.v1.core.single_type_kv_cache_manager:SlidingWindowManager"
CHUNK = "vllm.v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager"
STATE = "vllm.v1.core.single_type_kv_cache_manager:MambaManager"
ALLOCATE = "vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots"
HYBRID_HIT = "vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator.find_longest_cache_hit"
CORE = "vllm.v1.engine.core:EngineCore"
OFFLOADER = (
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler:OffloadingConnectorScheduler"
)
COPIER = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker:OffloadingConnectorWorker"
SIMPLE = "vllm.v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler"
SIMPLE_COPIER = "vllm.v1.simple_kv_offload.worker:SimpleCPUOffloadWorker"
PULLER = (
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler:NixlPullConnectorScheduler"
)
NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker"
PULL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker:NixlPullConnectorWorker"
