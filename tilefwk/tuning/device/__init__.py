"""Every run on the user's device. Start with `loop`, which all of them go through.

loop                 from a baseline, candidates and a runner to a confirmed, stored winner
verdict              the comparison that says whether a gain is real
runs                 one kernel's runs: taken in turns, counted, and stored at once
runner               what a runner is told, and what it answers
device               a device's lock and thread

program, replies     the runner of the user's command or callable, and what its reply may hold
harness              the runner of `--on-device`, and what it finds installed
bank_proof           the runner of `prove-bank`

settings, budget     what a tune is told, and each kernel's share of its runs
dispatch             which device takes which kernel
kernel_tune          one kernel of a tune, from its stored winner to its new one
model_candidates     the candidates that a cost model offers
searched_candidates  the candidates that a search on the device finds, where there is no model
warm_start           a short search around the winners of `other_shapes`
"""
