"""The process-wide store: what is kept, for how long, and when it is let go."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from thunder_amp._buffers import BUDGET
from thunder_amp._torch.storage import holders_of

from . import blind_spots, contents, mapped, optimizers, region, streams, threads, watch
from .casting import cast_together, ordinary_tensors
from .cuda_writes import cuda_writes
from .lock import DeferringLock
from .recall import Recall
from .records import Copy, Form, Record, Shortcuts, WeightEntry, WeightView, geometry_of
from .request import Lifetime, Pooled, Request

_FOREIGN = "writes to its memory cannot be seen (shared, pinned, a mapped file or another library's)"
_NUMPY = "writes to its memory cannot be seen (NumPy may hold a view of it)"
_THREADS = "another thread was running torch code, and might have written to it while it was marked"
_CAPTURED = "a CUDA graph may write to it"
_REGION = 'weight_cache="region"'
_BATCH = "it is not an nn.Parameter, so it is taken for a batch"
_LIMIT = "the cache is at its byte limit"
_UNUSUAL = "it is not an ordinary dense tensor on the CPU or CUDA"


class Store:
    """Everything here runs under the lock. Only shortcuts and recalls are read without it, by `CachedCasts`."""

    def __init__(self) -> None:
        self.lock = DeferringLock()
        self.shortcuts: defaultdict[object, Shortcuts] = defaultdict(dict)  # by (dtype, layout, lifetime)
        self.hits = 0
        self.misses = 0
        self.holds_cuda = False
        self.unusual: dict[str, str] = {}  # reasons for the weights that have no entry
        self._records: dict[int, Record] = {}  # by the storage's id
        self._regional: set[WeightEntry] = set()
        self._region_end = region.RegionEnd(partial(self.lock.defer, self._end_region))

    def entries(self) -> Iterator[WeightEntry]:
        for record in list(self._records.values()):
            yield from record.entries.values()

    # Serving

    def fetch(
        self, wanted: Sequence[tuple[Tensor, Request]], lifetime: Lifetime, has_parameters: bool, pooled: Pooled
    ) -> list[Tensor]:
        """The copies for which there was no valid shortcut.

        In a call that has parameters, a bare leaf is a batch or a checkpoint's input rather than a weight.
        """
        capturing = streams.is_capturing()
        in_region = region.is_open()
        results: dict[int, Tensor] = {}
        # The positions that wait for each cast. Two requests for one weight and dtype share it.
        waiting: dict[tuple[WeightEntry | int, torch.dtype], list[int]] = {}
        with self.lock:
            self._move_mapped([weight for weight, _ in wanted if isinstance(weight, torch.nn.Parameter)])
            for position, (weight, request) in enumerate(wanted):
                is_batch = has_parameters and not isinstance(weight, torch.nn.Parameter)
                entry = self._valid_entry(weight, request, lifetime, is_batch, in_region, capturing)
                found = None if entry is None else self._reuse(entry, weight, request, lifetime)
                if found is None:
                    waiting.setdefault((entry or id(weight), request.dtype), []).append(position)
                else:
                    results[position] = found
            casts = [(wanted[positions[0]][0], dtype) for (_, dtype), positions in waiting.items()]
            brief = {
                index
                for index, ((owner, _), (weight, _)) in enumerate(zip(waiting, casts, strict=True))
                if not isinstance(owner, WeightEntry) or (pooled is Pooled.TRAINABLE and weight.requires_grad)
            }
            made = cast_together(casts, () if pooled is Pooled.NONE else brief)
            for ((owner, dtype), positions), tensor in zip(waiting.items(), made, strict=True):
                results.update(dict.fromkeys(positions, tensor))
                # Under a fake tensor mode, the cast of a real weight is not real.
                if isinstance(owner, WeightEntry) and type(tensor) is Tensor:
                    if self._has_room(tensor.nbytes):
                        self._keep(owner, (dtype, None), streams.new_copy(tensor, tensor.nbytes))
                    else:
                        owner.not_kept = _LIMIT
            self.misses += len(made)
            self.hits += len(wanted) - len(made)
            if self._regional and in_region:
                self._region_end.arm()
        return [results[position] for position in range(len(wanted))]

    def _move_mapped(self, weights: Sequence[Tensor]) -> None:
        candidates = []
        for weight in weights:
            storage = watch.plain_storage(weight) if weight.is_cpu else None
            if storage is None or storage.resizable() or watch.is_marked(weight):
                continue
            # Looking is slow, so it is repeated only when a holder that may have been in the way is gone.
            record, holders = self._record(storage), holders_of(storage)
            if holders < record.unmovable_with and not threads.others_may_write():
                record.unmovable_with, record.foreign = holders, False
                candidates.append(weight)
        if candidates:
            mapped.move_out_of_files(candidates)

    def _valid_entry(
        self, weight: Tensor, request: Request, lifetime: Lifetime, is_batch: bool, in_region: bool, capturing: bool
    ) -> WeightEntry | None:
        """The weight's entry with nothing stale in it, or None if this request may keep nothing."""
        if weight.dtype == request.dtype:
            return None  # the "copy" would be the weight, and keep it alive
        storage = watch.plain_storage(weight)
        if storage is None:
            self.unusual[request.name] = _UNUSUAL
            return None
        record = self._record(storage)
        entry = self._entry(record, weight, request.name)
        if capturing and weight.is_cuda:
            # The graph must hold the cast itself. If it trains, its replays will also write unseen.
            if weight.requires_grad:
                self._give_up(record)
            return None
        if record.captured:
            entry.not_kept = _CAPTURED
            return None

        obstacle = self._watch(record, storage, weight)
        # None if the copy may outlast the region.
        why_regional = _BATCH if is_batch else {"region": _REGION, "auto": obstacle, "always": None}[lifetime]
        must_compare = obstacle is not None and lifetime != "always"
        if (why_regional and not in_region) or (must_compare and not contents.can_compare(weight)):
            entry.not_kept = why_regional
            return None

        if self._is_current(entry, weight, must_compare):
            entry.used_again = True
            if entry.saw_backward:
                entry.used_after_backward, entry.expendable = True, False
        else:
            self._expire(entry)
            entry.versions[id(weight)] = watch.version_of(weight)
            optimizers.on_step(self._on_optimizer_step, self._is_in_use).forget_bystanders()
            if must_compare:
                entry.whole = contents.whole(weight)
            # Another holder may be a DLPack export, which writes past the mark.
            if weight.is_cpu and (obstacle or watch.has_other_holders(storage)):
                entry.sample = contents.sample(weight)

        if not why_regional:
            entry.lasting = True
            self._regional.discard(entry)
        elif not entry.lasting:
            self._regional.add(entry)
        entry.not_kept = None if entry.lasting else why_regional
        if request.layout is None:
            entry.plain_dtypes.add(request.dtype)
        return entry

    def _record(self, storage: UntypedStorage) -> Record:
        key = id(storage)
        record = self._records.get(key)
        if record is not None and record.storage() is storage:
            return record
        if record is None:
            optimizers.on_step(self._on_optimizer_step, self._is_in_use)
            blind_spots.guard_storages(self._on_write)
        else:  # of a dead storage whose callback is still queued
            self._expire_all(record)
        if storage.device.type == "cuda":
            self.holds_cuda = True
        # The reference is to the storage, because torch.utils.swap_tensors refuses weakly referenced tensors.
        record = self._records[key] = Record(weakref.ref(storage, partial(self._on_storage_death, key)))
        return record

    def _entry(self, record: Record, weight: Tensor, name: str) -> WeightEntry:
        geometry = geometry_of(weight)
        entry = record.entries.get(geometry)
        if entry is None:
            entry = record.entries[geometry] = WeightEntry(name)
            # A bare leaf may be a passing slice of something that lives on.
            if not isinstance(weight, torch.nn.Parameter):
                entry.finalizer = weakref.ref(weight, partial(self._on_leaf_death, record, geometry))
        return entry

    def _watch(self, record: Record, storage: UntypedStorage, weight: Tensor) -> str | None:
        """Expire what a write has outdated, and mark the storage again. Returns why that is impossible."""
        if weight.is_cuda:
            cuda_writes(self.lock).expect_mark()
        if record.marked and watch.rely_on_mark(weight):
            return None
        if record.foreign:
            return _FOREIGN
        exported = watch.may_have_numpy_view(storage)
        if record.marked or not exported:
            # Before marking: a reader without the lock must never see the new mark beside an old shortcut.
            self._expire_all(record)
        record.marked = False
        if exported:
            return _FOREIGN if storage.is_shared() else _NUMPY
        if threads.others_may_write():
            return _THREADS
        record.marked = watch.mark(weight)
        record.foreign = not record.marked
        return _FOREIGN if record.foreign else None

    def _is_current(self, entry: WeightEntry, weight: Tensor, must_compare: bool) -> bool:
        if not entry.versions:
            return False
        version = watch.version_of(weight)
        if entry.versions.setdefault(id(weight), version) != version:
            return False
        if must_compare:
            return entry.whole is not None and entry.whole(weight)
        return entry.sample is None or entry.sample(weight)

    def _reuse(self, entry: WeightEntry, weight: Tensor, request: Request, lifetime: Lifetime) -> Tensor | None:
        """A kept copy if there is one. Having been reused, it gets its layout and a shortcut."""
        form, plain = entry.form_for(request), (request.dtype, None)
        copy = entry.copies.get(form) or entry.copies.get(plain)
        if copy is None:
            return None
        if request.layout is not None and form not in entry.copies:
            replaces = request.dtype not in entry.plain_dtypes
            if replaces or self._has_room(copy.nbytes):
                if weight.is_cuda:
                    streams.adopt(copy)
                with ordinary_tensors():
                    arranged = request.layout.arrange(copy.tensor)
                copy = streams.new_copy(arranged, copy.nbytes if replaces or arranged is not copy.tensor else 0)
                if replaces:
                    self._revoke_shortcuts(entry)
                    BUDGET.copies -= entry.copies.pop(plain).nbytes
                self._keep(entry, form, copy)

        record = self._records[id(weight.untyped_storage())]
        if weight.is_cuda:
            test: contents.Unchanged | None = streams.adopt(copy)
        else:
            test = entry.sample if record.marked or lifetime == "always" else entry.whole
        table, key = (request.dtype, request.layout, lifetime), id(weight)
        entry.shortcuts.add((table, key))
        self.shortcuts[table][key] = (
            copy.tensor,
            record.marked,
            record.storage,
            *geometry_of(weight),
            entry.versions[key],
            test,
        )
        return copy.tensor

    def vouch_for(self, recall: Recall, weights: Sequence[Tensor]) -> None:
        """Have it revoked with any of these weights' shortcuts."""
        for entry in map(self._entry_of, weights):
            if entry is None:
                recall.copies = None
            else:
                entry.recalls = [*(other for other in entry.recalls if other.copies is not None), recall]

    def _has_room(self, nbytes: int) -> bool:
        # A model uses its weights in a cycle, so evicting the oldest would evict each just before its turn.
        return nbytes <= BUDGET.room

    def _keep(self, entry: WeightEntry, form: Form, copy: Copy) -> None:
        if entry.versions:  # else it expired while it waited for the cast
            entry.copies[form] = copy
            BUDGET.copies += copy.nbytes

    # Letting go

    def before_backward(self, weights: Sequence[Tensor]) -> list[int]:
        """Leave a copy to the backward alone, which frees it as eager does, unless it is likely to be reused.

        Returns the positions of the weights that gain nothing from the cache: each of their values is used once.
        """
        used_once = []
        with self.lock:
            for position, weight in enumerate(weights):
                entry = self._entry_of(weight) if weight.requires_grad else None
                if entry and not entry.saw_backward:
                    entry.saw_backward = True
                    # Without a shortcut the next use comes through `fetch`, which takes note of it.
                    self._revoke_shortcuts(entry)
                    if entry.expendable:
                        self._drop_copies(entry)
                        used_once += [] if entry.used_again else [position]
        return used_once

    def expect_reuse(self, weights: Sequence[Tensor]) -> None:
        for entry in filter(None, map(self._entry_of, weights)):
            entry.expendable = False

    def shrink_to(self, nbytes: int) -> None:
        """Drop the latest weights' copies until the rest fit."""
        with self.lock:
            for entry in reversed(list(self.entries())):
                if BUDGET.copies > nbytes:
                    self._drop_copies(entry)

    def clear(self) -> None:
        """Forget everything but the state of the storages."""
        with self.lock:
            for record in list(self._records.values()):
                self._expire_all(record)
                record.entries.clear()
            self.unusual.clear()
            self.hits = self.misses = 0

    def _known(self, storage: UntypedStorage | None) -> Record | None:
        record = self._records.get(id(storage))
        return record if record is not None and record.storage() is storage else None

    def _entry_of(self, weight: Tensor) -> WeightEntry | None:
        record = self._known(watch.plain_storage(weight))
        return None if record is None else record.entries.get(geometry_of(weight))

    def _is_in_use(self, weight: Tensor) -> bool:
        record = self._known(watch.plain_storage(weight))
        return record is not None and any(entry.versions for entry in record.entries.values())

    def _revoke_shortcuts(self, entry: WeightEntry) -> None:
        while entry.recalls:
            entry.recalls.pop().copies = None
        while entry.shortcuts:
            table, key = entry.shortcuts.pop()
            self.shortcuts[table].pop(key, None)

    def _drop_copies(self, entry: WeightEntry) -> None:
        self._revoke_shortcuts(entry)
        while entry.copies:
            BUDGET.copies -= entry.copies.popitem()[1].nbytes

    def _expire(self, entry: WeightEntry) -> None:
        """The weight's value has changed, or can no longer be vouched for."""
        if not entry.versions:
            return
        self._drop_copies(entry)
        if entry.saw_backward:
            entry.expendable = not entry.used_after_backward
        entry.saw_backward = entry.used_after_backward = entry.used_again = entry.lasting = False
        entry.sample = entry.whole = None
        entry.versions.clear()
        self._regional.discard(entry)

    def _expire_all(self, record: Record) -> None:
        for entry in record.entries.values():
            self._expire(entry)

    def _give_up(self, record: Record) -> None:
        record.captured = True
        self._expire_all(record)

    # Events

    def _on_optimizer_step(self, weights: list[Tensor]) -> None:
        capturing = streams.is_capturing()
        with self.lock:
            # By id, because the weights in a flat buffer have one storage.
            storages = {id(storage): storage for storage in map(watch.plain_storage, weights) if storage is not None}
            for storage in storages.values():
                if capturing:
                    self._give_up(self._record(storage))
                elif self._on_write(storage):
                    watch.unmark(storage)

    def _on_write(self, storage: UntypedStorage) -> bool:
        if (record := self._known(storage)) is not None:
            with self.lock:
                self._expire_all(record)
        return record is not None

    def _on_storage_death(self, key: int, reference: "weakref.ref[UntypedStorage]") -> None:
        def forget() -> None:
            record = self._records.get(key)
            if record is not None and record.storage is reference:
                self._expire_all(self._records.pop(key))
                record.entries.clear()

        self.lock.defer(forget)

    def _on_leaf_death(self, record: Record, geometry: WeightView, _: object) -> None:
        def forget() -> None:
            if (entry := record.entries.pop(geometry, None)) is not None:
                self._expire(entry)

        self.lock.defer(forget)

    def _end_region(self) -> None:
        while self._regional:
            self._expire(self._regional.pop())


STORE = Store()
