import copy
import json
import math

from faults.collector import fault
from mlconform.contracts.collector import Best, Stat
from toys.collector import Toy


@fault("COL-33", "latest")
@fault("COL-37")
class ReadsTheStatsARoundAhead(Toy):
    fetched = ahead = None

    def begin(self):
        self.fetched, self.ahead = self.ahead or {}, copy.deepcopy(self.stat_table)
        return super().begin()

    def stats_for(self, name):
        return self.fetched.get(name)


@fault("COL-33", "failed-at-first", "failed-later")
class CountsAFailureAsACostOf0(Toy):
    def fail(self, tally, name, why):
        super().fail(tally, name, why)
        before = self.stat_table.get(name, {"main": Stat(0.0, 0.0)})
        self.stat_table[name] = {key: self.updated(stat, 0.0) for key, stat in before.items()}


@fault("COL-33", "out-of-order")
class PairsResultsByPosition(Toy):
    def begin(self):
        tally = super().begin()
        self.names = [name for name, _ in tally.queue]
        return tally

    def finish(self, tally):
        tally.successes = dict(zip(self.names, tally.successes.values(), strict=False))
        return super().finish(tally)


@fault("COL-34", "example", "keys", "zero")
class UpdatesBeforeItScores(Toy):
    def trajectory(self, episode, stat):
        return super().trajectory(episode, self.updated(stat, episode.cost))


@fault("COL-34", "example", "keys", "no-decay")
class DecaysTheWrongSide(Toy):
    def updated(self, stat, cost):
        return Stat(stat.default, stat.average + self.config.decay * (cost - stat.average))


@fault("COL-34", "reported")
class ReportsTheTrainingReward(Toy):
    def reported(self, cost, stat):
        return self.score(cost, stat.average)


@fault("COL-35")
class ChecksNoCost(Toy):
    def check(self, costs, defaults):
        pass


@fault("COL-35", "infinite")
class LooksOnlyForNan(Toy):
    def check(self, costs, defaults):
        super().check([cost for cost in costs if not math.isinf(cost)], defaults)


@fault("COL-35", "infinite-default")
class TrustsTheHeuristic(Toy):
    def check(self, costs, defaults):
        super().check(costs, [])


@fault("COL-36", "rounds", "merge")
class PrefersTheLaterOnATie(Toy):
    @staticmethod
    def offer(table, name, key, candidate):
        if candidate.cost <= table.setdefault(name, {}).setdefault(key, candidate).cost:
            table[name][key] = candidate


@fault("COL-36", "rounds")
class TakesACostOf0ForNone(Toy):
    @staticmethod
    def offer(table, name, key, candidate):
        held = table.setdefault(name, {}).setdefault(key, candidate)
        if not held.cost or candidate.cost < held.cost:
            table[name][key] = candidate


@fault("COL-36", "load")
class SavesWholeNumbers(Toy):
    def save_best(self, path):
        table = {
            name: {key: Best(int(cost), actions) for key, (cost, actions) in entries.items()}
            for name, entries in self.best_table.items()
        }
        path.write_text(json.dumps(table))


@fault("COL-36", "load")
class SavesOnlyOnce(Toy):
    def save_best(self, path):
        if not path.exists():
            super().save_best(path)


@fault("COL-36", "merge")
class MergesByItem(Toy):
    @classmethod
    def merge(cls, merged, table):
        merged.update(table)


@fault("COL-37")
class IgnoresTheUsersSampler(Toy):
    def sample(self):
        return self.random.sample(self.corpus.names, self.config.round_size)


@fault("COL-43")
class SavesWhatItLoaded(Toy):
    def save_state(self, folder):
        if not self.config.resume_from:
            super().save_state(folder)


@fault("COL-43")
class ResumesWithoutItsBest(Toy):
    def resume(self, stats, best):
        super().resume(stats, {})
