"""The words that every part shares."""

from enum import StrEnum


class Cause(StrEnum):
    """Why an incident happened."""

    PREEMPTED = "Preempted"
    NODE_LOST = "NodeLost"
    HOST_OOM = "HostOOM"
    DEVICE_OOM = "DeviceOOM"
    CRASH = "Crash"
    HANG = "Hang"
    PARTITION = "Partition"
    STRAGGLER = "Straggler"
    CORRUPTION = "Corruption"
    HARDWARE = "Hardware"


class Action(StrEnum):
    """What was done about an incident: a rung of the recovery ladder, or a cure that needs none."""

    REGROUP = "Regroup"
    RESTART = "Restart"
    REPLACE = "Replace"
    RESUME = "Resume"
    SHRINK_MICRO_BATCH = "ShrinkMicroBatch"
    REBALANCE = "Rebalance"
    RETRY = "Retry"
    FAIL = "Fail"


class Mode(StrEnum):
    """How a script meets a change of roster."""

    IN_PLACE = "InPlace"  # seawall.join(): its processes regroup
    RESTART = "Restart"  # seawall.join(in_place=False): they save, restart and restore
    PLAIN = "Plain"  # it does not use the library: they restart


class Backend(StrEnum):
    AUTO = "Auto"
    NCCL = "NCCL"
    GLOO = "Gloo"
