/* Corpora of many shards, which `prepare` makes only from gigabytes of text. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "worker/apps/bert/data/loader.h"
#include "worker/apps/bert/data/prepare/output/writer.h"
#include "worker/apps/bert/model/random.h"

enum {
    VOCABULARY_SIZE = 100000,
    SHARD_TOKENS = 5000,
    DOCUMENTS = 300,
    HUGE_DOCUMENT = 100,
    SEQUENCE_LENGTH = 64,
};

struct fixture {
    char folder[32];
    struct corpus corpus;
    uint32_t tokens;
};

#define assert_ok(call) assert_int_equal((call), STATUS_OK)

/* Each token's id tells its place in the corpus. Counting down uses the widest ids. */
static uint32_t id_at(uint64_t position)
{
    return VOCABULARY_SIZE - 1 - (uint32_t)position;
}

static void make_vocabulary(struct vocabulary *vocabulary)
{
    struct error error;
    for (int id = 0; id < VOCABULARY_SIZE; id++) {
        char numbered[16];
        snprintf(numbered, sizeof numbered, "w%d", id);
        const char *token = id < SPECIAL_COUNT ? special_tokens[id] : numbered;
        assert_ok(vocabulary_add(vocabulary, token, strlen(token), &error));
    }
    assert_ok(vocabulary_finish(vocabulary, "numbered", &error));
}

static void write_documents(struct fixture *fixture, struct writer *writer)
{
    struct error error;
    for (uint64_t document = 0; document < DOCUMENTS; document++) {
        uint64_t length = 2 + random_below(random_at(1, document), 300);
        for (uint64_t i = 0; i < (document == HUGE_DOCUMENT ? 3 * SHARD_TOKENS : length); i++) {
            uint32_t token = token_make(id_at(fixture->tokens++), i % 11 == 0);
            assert_ok(writer_add(writer, &token, 1, &error));
        }
        assert_ok(writer_end_document(writer, &error));
    }
    assert_ok(writer_finish(writer, &error));
}

static int make_corpus(void **state)
{
    struct fixture *fixture = *state = test_calloc(1, sizeof *fixture);
    *fixture = (struct fixture){.folder = "shards-XXXXXX"};
    const char *folder = mkdtemp(fixture->folder);
    assert_non_null(folder);

    struct vocabulary vocabulary = {0};
    struct writer writer;
    struct error error;
    make_vocabulary(&vocabulary);
    writer_init(&writer, folder, &vocabulary, SHARD_TOKENS);
    write_documents(fixture, &writer);
    assert_ok(corpus_save(folder, &vocabulary, TRAIT_ALL, writer.finished, writer.finished_count,
                          &error));
    writer_free(&writer);
    vocabulary_free(&vocabulary);
    assert_ok(corpus_open(&fixture->corpus, folder, &error));
    return 0;
}

static int remove_corpus(void **state)
{
    struct fixture *fixture = *state;
    struct error error;
    char path[PATH_MAX];
    for (size_t i = 0; i < fixture->corpus.shard_count; i++)
        unlink(fixture->corpus.shards[i].path);
    assert_ok(path_join(path, fixture->folder, CORPUS_VOCABULARY, &error));
    unlink(path);
    assert_ok(path_join(path, fixture->folder, CORPUS_MANIFEST, &error));
    unlink(path);
    int removed = rmdir(fixture->folder);
    corpus_close(&fixture->corpus);
    test_free(fixture);
    return removed;
}

static void test_only_a_huge_document_is_cut_between_shards(void **state)
{
    const struct fixture *fixture = *state;
    const struct corpus *corpus = &fixture->corpus;
    assert_true(corpus->shard_count > 8);
    assert_int_equal(corpus->token_count, fixture->tokens);
    assert_int_equal(corpus->document_count, DOCUMENTS + 1);
    for (size_t i = 0; i < corpus->shard_count; i++) {
        assert_int_equal(corpus->shards[i].header->token_bits, 18);
        assert_true(corpus->shards[i].header->token_count <= 2 * SHARD_TOKENS);
    }
}

static void test_passages_hold_every_token_once_in_order(void **state)
{
    const struct fixture *fixture = *state;
    struct passages passages;
    struct error error;
    assert_ok(passages_init(&passages, &fixture->corpus, SEQUENCE_LENGTH, &error));
    uint64_t position = 0;
    for (uint64_t number = 0; number < passages.count; number++) {
        struct passage passage = passages_get(&passages, number);
        uint32_t tokens[SEQUENCE_LENGTH];
        assert_in_range(passage.span.length, PASSAGE_MIN_TOKENS, SEQUENCE_LENGTH);
        assert_ok(shard_read(passage.shard, passage.span, tokens, &error));
        for (uint32_t i = 0; i < passage.span.length; i++)
            assert_int_equal(token_id(tokens[i]), id_at(position++));
    }
    assert_int_equal(position, fixture->tokens);
    passages_free(&passages);
}

static void test_random_second_parts_come_from_every_shard(void **state)
{
    const struct corpus *corpus = &((const struct fixture *)*state)->corpus;
    struct sampler sampler;
    struct bert_batch batch;
    struct error error;
    const struct sampler_settings settings = {.sequence_length = SEQUENCE_LENGTH, .seed = 7};
    assert_ok(sampler_init(&sampler, corpus, settings, &error));
    struct bert_limits limits = sampler_limits(&sampler, 500);
    assert_ok(bert_batch_init(&batch, &limits, &error));
    assert_ok(sampler_fill(&sampler, (struct sample_range){0, 500}, &batch, &error));
    for (int i = 0; i < batch.masked_count; i++)
        batch.tokens[batch.masked_positions[i]] = batch.masked_labels[i];

    uint64_t seen = 0;
    for (int i = 0; i < batch.sequence_count; i++) {
        uint32_t last = (uint32_t)batch.tokens[batch.offsets[i + 1] - 2];
        if (batch.next_labels[i] == 1)
            seen |= UINT64_C(1) << corpus_shard_around(corpus, id_at(0) - last);
    }
    assert_int_equal(seen, (UINT64_C(1) << corpus->shard_count) - 1);
    bert_batch_free(&batch);
    sampler_free(&sampler);
}

static void test_a_loader_gives_the_samplers_batches_whatever_it_expected(void **state)
{
    const struct sampler_settings settings = {.sequence_length = SEQUENCE_LENGTH};
    struct sampler sampler;
    struct loader *loader;
    struct bert_batch direct;
    struct error error;
    assert_ok(sampler_init(&sampler, &((struct fixture *)*state)->corpus, settings, &error));
    struct bert_limits limits = sampler_limits(&sampler, 4);
    assert_ok(bert_batch_init(&direct, &limits, &error));
    assert_ok(loader_open(&sampler, &limits, &loader, &error));
    for (uint64_t turn = 0; turn < 3000; turn++) {
        uint64_t draw = random_at(2, turn);
        struct sample_range range = {draw % 7, draw / 7 % 5};
        if (draw / 35 % 3 > 0) {
            loader_expect(loader, range);
            continue;
        }
        const struct bert_batch *batch;
        assert_ok(loader_take(loader, range, &batch, &error));
        assert_ok(sampler_fill(&sampler, range, &direct, &error));
        assert_int_equal(batch->sequence_count, range.count);
        assert_memory_equal(batch->tokens, direct.tokens,
                            (size_t)bert_batch_tokens(&direct) * sizeof *direct.tokens);
    }
    loader_close(loader);
    bert_batch_free(&direct);
    sampler_free(&sampler);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_a_huge_document_is_cut_between_shards),
        cmocka_unit_test(test_passages_hold_every_token_once_in_order),
        cmocka_unit_test(test_random_second_parts_come_from_every_shard),
        cmocka_unit_test(test_a_loader_gives_the_samplers_batches_whatever_it_expected),
    };
    return cmocka_run_group_tests(tests, make_corpus, remove_corpus);
}
