"""Each shard on two servers, so that losing one costs no step.

Workers call a shard's primary copy, which passes every change on to its backup and answers nothing until the backup
has confirmed. Only the coordinator, in worker 0, changes who is which, and it numbers each change with a new epoch. A
backup refuses a primary of an earlier epoch, so a primary that has been cut off can never answer again.
"""
