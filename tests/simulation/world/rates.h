/* The links' rates, and what the scheduler believes of them. */
#pragma once

struct scheduler;

/* In bytes a second. */
double any_rate(void);

/* Starts an epoch in which about half of the links have other rates. */
void rates_shuffle(struct scheduler *scheduler);

/* Has all links measured again, and any reading believed. */
void rates_fall_behind(struct scheduler *scheduler);
