/* Several machines' voters, with their votes, results and partitions delayed at random. */
#include <stdlib.h>
#include <string.h>

#include "unit.h"
#include "worker/lib/order/voter.h"

enum {
    MACHINES = 3,
    PARTITION = 1024,
    CREDIT = 4,
    MOST_GRANTS = 4096
};

struct machine {
    struct voter *voter;
    enum {
        IDLE,
        VOTED,
        ANSWERED
    } state;
    struct vote vote;
    struct grant grants[MOST_GRANTS];
    size_t granted;
    size_t finished;

    struct nccl_terms offer;
    size_t collectives;
    size_t grants_before[MOST_GRANTS]; /* each collective */
};

struct election {
    uint64_t seed;
    struct roster roster;
    struct machine machines[MACHINES];
    uint64_t rounds;
};

static struct election *election_create(uint64_t seed)
{
    struct election *election = test_calloc(1, sizeof *election);
    struct error error;
    election->seed = seed;
    election->roster = (struct roster){
        .machine_count = MACHINES,
        .local_size = 1,
        .geometry = {.partition_bytes = PARTITION, .credit = CREDIT},
    };
    for (int i = 0; i < MACHINES; i++)
        assert_int_equal(voter_create(&election->roster, &election->machines[i].voter, &error), 0);
    static const struct nccl_id id = {"the first machine's"};
    election->machines[0].offer = (struct nccl_terms){.lane_part = 64, &id};
    election->machines[1].offer.lane_part = 20;
    election->machines[2].offer.lane_part = 33;
    return election;
}

static void election_destroy(struct election *election)
{
    for (int i = 0; i < MACHINES; i++)
        voter_destroy(election->machines[i].voter);
    test_free(election);
}

static void submit(struct machine *machine, uint32_t id, uint64_t bytes, int32_t priority)
{
    struct description description = {.count = bytes, .subject = id, .dtype = DTYPE_U8};
    struct error error;
    assert_int_equal(voter_note_ready(machine->voter, &description, priority, &error), 0);
}

/* The server's part: summon the others, or answer once all have voted. */
static void serve(struct election *election, const struct vote *vote)
{
    struct machine *machines = election->machines;
    int voted = 0;
    for (int i = 0; i < MACHINES; i++) {
        voted += machines[i].state == VOTED;
        if (machines[i].state != VOTED && vote->summon)
            voter_note_summons(machines[i].voter, vote->round);
    }
    if (voted < MACHINES)
        return;
    for (int i = 0; i < MACHINES * MACHINES; i++) {
        struct vote *into = &machines[i / MACHINES].vote;
        assert_int_equal(into->size, vote->size);
        for (size_t at = 0; at < vote->size; at++)
            into->bytes[at] = (char)(into->bytes[at] & machines[i % MACHINES].vote.bytes[at]);
        machines[i / MACHINES].state = ANSWERED;
    }
    election->rounds++;
}

static bool vote_or_count(struct election *election, struct machine *machine)
{
    struct error error;
    if (machine->state == ANSWERED) {
        struct nccl_terms terms;
        assert_int_equal(voter_count(machine->voter, &terms, &error), 0);
        assert_int_equal(terms.lane_part, 20);
        assert_string_equal(terms.id->bytes, "the first machine's");
        while (terms.collectives-- > 0)
            machine->grants_before[machine->collectives++] = machine->granted;
        while (voter_next_grant(machine->voter, &machine->grants[machine->granted]))
            assert_true(++machine->granted < MOST_GRANTS);
        machine->state = IDLE;
        return true;
    }
    if (!voter_cast(machine->voter, machine->offer, &machine->vote))
        return false;
    machine->state = VOTED;
    serve(election, &machine->vote);
    return true;
}

static bool finish_one(struct election *election, struct machine *machine)
{
    for (int i = 0; i < MACHINES; i++) {
        if (election->machines[i].granted <= machine->finished)
            return false;
    }
    voter_note_finished(machine->voter, &machine->grants[machine->finished++]);
    return true;
}

/* Makes one of the possible moves, or returns false if there is none. */
static bool move(struct election *election)
{
    uint32_t first = draw(&election->seed, 2 * MACHINES);
    for (uint32_t i = first; i < first + 2 * MACHINES; i++) {
        struct machine *machine = &election->machines[i / 2 % MACHINES];
        if (i % 2 ? finish_one(election, machine) : vote_or_count(election, machine))
            return true;
    }
    return false;
}

static void settle(struct election *election)
{
    for (int moves = 0; move(election); moves++)
        assert_true(moves < 1000000);
}

static void test_machines_grant_the_same_partitions_whatever_their_order(void **state)
{
    (void)state;
    enum {
        TENSORS = 61
    }; /* a prime, so that every stride visits all */
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct election *election = election_create(seed);
        uint32_t spacing = seed % 3 ? 1 : 97; /* ids beyond the first bitmap */
        uint32_t submitted[MACHINES] = {0};
        size_t partitions = 0;
        for (int left = MACHINES * TENSORS; left > 0;) {
            uint32_t who = draw(&election->seed, 3 * MACHINES);
            if (who >= MACHINES || submitted[who] == TENSORS) {
                move(election);
                continue;
            }
            uint32_t tensor = submitted[who]++ * (1 + who * 17) % TENSORS;
            uint64_t bytes = tensor * tensor * 7 % (6 * PARTITION);
            submit(&election->machines[who], tensor * spacing, bytes, (int32_t)(tensor % 5));
            partitions += who == 0 ? max_u64(divide_up(bytes, PARTITION), 1) : 0;
            for (int i = 0; i < (tensor == 7 ? 150 : 1); i++) /* more than one vote holds */
                voter_note_collective(election->machines[who].voter);
            left--;
        }
        settle(election);
        for (int i = 0; i < MACHINES; i++) {
            assert_int_equal(election->machines[i].finished, partitions);
            assert_memory_equal(election->machines[i].grants, election->machines[0].grants,
                                partitions * sizeof(struct grant));
            assert_int_equal(election->machines[i].collectives, TENSORS + 149);
            assert_memory_equal(election->machines[i].grants_before,
                                election->machines[0].grants_before,
                                sizeof election->machines->grants_before);
        }
        election_destroy(election);
    }
}

static void test_urgent_tensor_overtakes_within_one_credit(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct election *election = election_create(seed);
        struct machine *machines = election->machines;
        submit(&machines[0], 1, 16, 9);
        for (int i = 0; i < MACHINES; i++)
            submit(&machines[i], 0, 256 * PARTITION, 0);
        for (int last = 1; last < MACHINES; last++) {
            for (uint32_t moves = draw(&election->seed, 200); moves > 0; moves--)
                move(election);
            submit(&machines[last], 1, 16, 9);
        }
        size_t finished = machines[MACHINES - 1].finished;
        settle(election);

        size_t place = 0;
        while (machines[0].grants[place].description.subject != 1)
            assert_true(++place <= finished + CREDIT);
        assert_int_equal(machines[0].finished, 257);
        election_destroy(election);
    }
}

static void test_votes_do_not_spin_while_a_rank_is_late(void **state)
{
    (void)state;
    struct election *election = election_create(1);
    for (uint32_t i = 0; i < MACHINES; i++)
        submit(&election->machines[i], i, 16, 0);
    settle(election);
    assert_int_equal(election->rounds, 1);
    assert_int_equal(election->machines[0].granted, 0);

    for (uint32_t i = 1; i < MACHINES; i++) {
        submit(&election->machines[i], 0, 16, 0);
        settle(election);
    }
    assert_int_equal(election->rounds, MACHINES);
    assert_int_equal(election->machines[0].finished, 1);
    election_destroy(election);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_machines_grant_the_same_partitions_whatever_their_order),
        cmocka_unit_test(test_urgent_tensor_overtakes_within_one_credit),
        cmocka_unit_test(test_votes_do_not_spin_while_a_rank_is_late),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
