/* The limits of docs/guides/security.md that no sound node exceeds, or that take long to reach. */
#include <string.h>

#include "scheduler/membership.h"
#include "scheduler/tensors.h"
#include "tests/unit/unit.h"
#include "worker/lib/intake/intake.h"

static char *letters(size_t count)
{
    static char text[1024];
    memset(text, 'x', count);
    text[count] = '\0';
    return text;
}

static enum status declare(struct tensors *tensors, char *name, struct error *error)
{
    struct description description = {0};
    Gs__Declare message = GS__DECLARE__INIT;
    message.name = name;
    message.description = (ProtobufCBinaryData){sizeof description, (uint8_t *)&description};
    return tensors_declare(tensors, "worker 0", &message, &(Gs__TensorId)GS__TENSOR_ID__INIT,
                           error);
}

static void test_the_scheduler_takes_tensor_names_of_up_to_255_bytes(void **state)
{
    (void)state;
    struct tensors tensors = {0};
    struct error error;
    assert_int_equal(declare(&tensors, letters(255), &error), STATUS_OK);
    assert_int_equal(declare(&tensors, letters(256), &error), STATUS_PEER);
    assert_int_equal(tensors.count, 1);
    tensors_free(&tensors);
}

static void test_a_full_scheduler_answers_only_for_names_that_it_knows(void **state)
{
    (void)state;
    struct tensors tensors = {.count = 1048575};
    struct error error;
    assert_int_equal(declare(&tensors, "last", &error), STATUS_OK);
    assert_int_equal(declare(&tensors, "extra", &error), STATUS_UNSUPPORTED);
    assert_string_equal(error.message,
                        "worker 0 submitted \"extra\", but a job has at most 1048576 names");
    assert_int_equal(declare(&tensors, "last", &error), STATUS_OK);
    tensors_free(&tensors);
}

static void test_a_name_too_many_fails_its_call_and_not_the_job(void **state)
{
    (void)state;
    struct intake intake;
    struct error error;
    intake_init(&intake, NULL, NULL);
    intake.name_count = 1048576;
    assert_int_equal(intake_submit(&intake, &(struct request){0}, "extra", 0, &error),
                     STATUS_UNSUPPORTED);
    assert_string_equal(error.message, "\"extra\" is one more than the 1048576 names of a job");
    assert_int_equal(intake.failure.status, STATUS_OK);
    intake_free(&intake);
}

static void test_a_node_whose_texts_are_too_long_is_turned_away(void **state)
{
    (void)state;
    struct membership membership;
    struct settings settings = {.machine_count = 2, .server_count = 1};
    struct error error;
    membership_init(&membership, &settings, (struct outbox){0});
    Gs__Node node = GS__NODE__INIT;
    Gs__Geometry wishes = GS__GEOMETRY__INIT;
    Gs__Join join = GS__JOIN__INIT;
    join.node = &node;
    join.wishes = &wishes;
    join.is_server = true;
    join.timeout = join.heartbeat_interval = 1;

    const struct {
        char **text;
        size_t most;
    } fields[] = {{&node.host, 255},    {&join.link, 255},    {&join.machine_key, 255},
                  {&join.boot_id, 255}, {&join.network, 255}, {&node.address, ADDRESS_SIZE - 1}};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        *fields[i].text = letters(fields[i].most);
        assert_int_equal(membership_screen(&membership, &join, &error), STATUS_OK);
        *fields[i].text = letters(fields[i].most + 1);
        assert_int_equal(membership_screen(&membership, &join, &error), STATUS_SETTING);
        *fields[i].text = "";
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_scheduler_takes_tensor_names_of_up_to_255_bytes),
        cmocka_unit_test(test_a_full_scheduler_answers_only_for_names_that_it_knows),
        cmocka_unit_test(test_a_name_too_many_fails_its_call_and_not_the_job),
        cmocka_unit_test(test_a_node_whose_texts_are_too_long_is_turned_away),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
